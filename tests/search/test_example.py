from workbench import finish, made_up

from kernelgrove.search import example
from kernelgrove.storage.store import Store


def test_the_packed_example_holds_the_run_and_none_of_its_weights(tmp_path):
    run = finish(made_up(Store(), 3))
    for name in ("weights.pt", "times.json"):
        (run.store.run_folder(run.id) / name).write_text("{}")
    example.pack(run.store, tmp_path / "example.zip")
    opened = example.unpack(tmp_path / "example.zip", tmp_path / "opened")
    assert opened.runs() == run.store.runs() and opened.nodes(run.id) == run.store.nodes(run.id)
    assert [file.name for file in opened.run_folder(run.id).iterdir()] == ["times.json"]
