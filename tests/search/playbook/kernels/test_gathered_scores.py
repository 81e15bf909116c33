import pytest
import torch
from kernel_backends import Backend, assert_near, find

NAME = "gathered_scores.gathered_scores"
BOTH = pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])


@BOTH
@pytest.mark.parametrize(("count", "queries", "keys"), [(3, 35, 40), (1, 1, 1), (0, 2, 2)])
def test_it_sums_what_queries_and_keys_look_up(run, count, queries, keys):
    by_query, by_key = torch.randn(count, queries, 7).half(), torch.randn(count, 9, keys).half().mT
    query_index, key_index = torch.randint(7, (queries, keys)), torch.randint(9, (queries, keys)).T
    own = by_query.double().gather(-1, query_index.expand(count, -1, -1))
    other = by_key.double().gather(-1, key_index.expand(count, -1, -1))
    assert_near(run(NAME, by_query, query_index, by_key, key_index, 0.5, 2), 0.5 * own + 2 * other.mT, torch.float16)


@BOTH
def test_an_index_outside_its_table_gives_nan(run):
    table, index = torch.ones(1, 2, 3), torch.tensor([[0, 2**32], [-1, 2]])
    assert run(NAME, table, index, table, index * 0).isnan().tolist() == [[[False, True], [True, False]]]


def test_indices_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        find(NAME)(table := torch.ones(1, 2, 3), index := torch.zeros(2, 3).long(), table, index)
