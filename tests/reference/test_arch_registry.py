"""The families against transformers' config classes, the catalog and the manual."""

import copy
import json

import architecture_table
import catalog
import config_fields
import transformers


def test_the_table_of_fields_is_current():
    stale = "run tests/reference/config_fields.py, and classify any new field"
    # Some classes build their defaults from a set, so the order of keys varies.
    assert json.loads(config_fields.TABLE.read_text()) == json.loads(config_fields.table()), stale


def test_the_manual_lists_what_the_command_does(weigh):
    stale = "run tests/reference/architecture_table.py"
    assert architecture_table.PAGE.read_text() == architecture_table.page(weigh), stale
    rows = [line.split() for line in weigh("architectures").stdout.decode().splitlines()]
    assert ["LlamaForCausalLM", "llama"] in rows
    assert ["Gemma3ForConditionalGeneration", "gemma3", "yes"] in rows


def config_types(config):
    """Those of a config and of the configs within it."""
    inner = [it for it in vars(config).values() if isinstance(it, transformers.PreTrainedConfig)]
    return {config.model_type}.union(*map(config_types, inner))


def test_every_config_class_has_a_row_in_the_catalog():
    rows = [row for module in catalog.modules() for row in catalog.rows_of(module).values()]
    classes = [(getattr(transformers, row.model_class).config_class, row) for row in rows]
    built = set().union(*(config_types(own(**copy.deepcopy(row.settings))) for own, row in classes))
    mapped = {config_fields.class_of(name).model_type for name in json.loads(config_fields.table())}
    # transformers cannot build these here, so their rows write the config by hand.
    assert mapped - built == {"gemma3n", "gemma3n_vision", "granite4_vision_text"}
