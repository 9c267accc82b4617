import pytest

from lockstep.cli.main import main
from support.installs import ROOT


def test_every_example_is_listed_and_printed_as_it_is(capsys):
    main(["examples"])
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"two-models.yaml", "ray/ssh.yaml", "grafana.json", "load-balancer/nginx.conf"} <= set(
        names
    )
    for name in names:
        main(["examples", name])
        assert capsys.readouterr().out == (ROOT / "configs" / name).read_text()


@pytest.mark.parametrize("name", ["aws", "../pyproject.toml", "ray", ""])
def test_any_other_name_gets_the_list(name):
    with pytest.raises(SystemExit, match=r"try .*ray/aws\.yaml"):
        main(["examples", name])
