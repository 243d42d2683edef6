from cli_helpers import run_cli

from toughen.settings.recipe import Recipe


def test_list_topics_and_settings_prints_all_names(capsys):
    assert run_cli("list") == run_cli("list settings") == 0
    out = capsys.readouterr().out
    assert all(
        word in out for word in ["wrn-34-10", "atss-paper", "method.beta", *Recipe.describe()]
    )
