"""The parts of the CLI that need no daemon."""

import pkgutil

import pytest

from capsule_client import Denied, InvalidParams
from capsule_client.cli import values, verbs
from capsule_client.cli.main import VERBS, load_verb
from capsule_client.cli.output import HINTS, explain


def test_values_as_people_type_them():
    assert [values.duration(text) for text in ("90", "90s", "1.5m", "1m 30s", "90000ms")] == [90] * 5
    assert [values.size(text) for text in ("512M", "512mb", "0.5G", "512 MiB", "536870912")] == [512 * 2**20] * 5


def test_each_verb_has_a_module_of_its_name():
    assert {name: module for name, (module, _) in VERBS.items()} == {
        module.name.replace("_", "-"): module.name for module in pkgutil.iter_modules(verbs.__path__)
    }, "each file in cli/verbs/ needs a line in VERBS, in cli/verbs/__init__.py"


def test_an_error_that_blames_a_parameter_names_its_option():
    assert explain(Denied("set defaultUser", field="defaultUser")) == "set defaultUser (here, that is --user)"


@pytest.mark.parametrize("field", [None, "arguments[0]"])
def test_no_hint_is_guessed_from_the_daemons_words(field):
    assert explain(InvalidParams("set defaultUser", field=field)) == "set defaultUser"


@pytest.mark.parametrize("hint", HINTS.values())
def test_each_hint_names_a_real_option(hint):
    _, parser = load_verb("start")
    assert hint.split()[0].rstrip(",;") in parser.options()
