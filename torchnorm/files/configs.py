"""Reads a run's YAML config as plain data. A tag is passed over, and builds nothing."""

from typing import Any

import yaml

from torchnorm.files.opening import FilePath, blaming, open_for_reading

MAX_BYTES = 1 << 17
MAX_KEYS = 10_000  # in one mapping, which merges could otherwise double at every line
MAX_DEPTH = 50


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_KEYS:
            raise ValueError(f"it is past the limit of {MAX_KEYS:,} keys.")

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise ValueError(f"it is past the limit of {MAX_DEPTH} levels of nesting.")
        super().fetch_more_tokens()

    def without_tag(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node)
        return self.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else tag


_Loader.add_multi_constructor("", _Loader.without_tag)


def read_config(path: FilePath) -> dict[Any, Any]:
    with blaming(path), open_for_reading(path) as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_BYTES >> 10} KiB for a config.")
        try:
            config = yaml.load(content, _Loader)
        except yaml.YAMLError as error:
            raise ValueError(f"it is not valid YAML: {error}") from None
        if not isinstance(config, dict):
            raise ValueError("it is not a YAML mapping of settings.")
        return config
