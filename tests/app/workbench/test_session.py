from streamlit.testing.v1 import AppTest
from workbench import finish, made_up

from kernelgrove.app.workbench import session
from kernelgrove.search import example
from kernelgrove.storage.store import Store


def start():
    from kernelgrove.app.workbench.pages import start

    start.page()


def candidate():
    from kernelgrove.app.workbench import session
    from kernelgrove.app.workbench.pages import candidate

    candidate.page(session.current())


def test_a_bundled_example_is_offered_with_its_card_and_can_only_be_looked_at(tmp_path, monkeypatch):
    example.pack(finish(made_up(Store(tmp_path / "recorded"), 5)).store, tmp_path / "example.zip")
    monkeypatch.setattr(example, "EXAMPLE", tmp_path / "example.zip")
    first, second = (AppTest.from_function(page, default_timeout=120) for page in (start, candidate))
    assert any("recorded on Some card" in html.proto.body for html in first.run().get("html"))
    next(button for button in first.button if button.label == "Open the example").click().run()
    second.session_state["place"] = first.session_state["place"]
    assert not second.run().exception
    assert [button.label for button in second.button if not button.disabled and "parent" not in button.label] == []
    assert session.own_store().runs() == []
