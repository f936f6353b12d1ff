"""Finds what a `$ref` means, inside its own document. Nothing is ever fetched."""

from typing import Any
from urllib.parse import urljoin

from bellpull.gateway.text.json_schema import Schema, at_pointer

_ROOT = "file:///root.json"  # any URL does, as the base of a document that names none


def _absolute(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:  # no URL, as an `id` in an example may well be
        return reference


class References:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._named: dict[str, Any] = {_ROOT: root}
        self._bases: dict[int, str] = {}  # by the id() of a schema
        self._is_old_draft = "/draft-0" in str(at_pointer(root, "#/$schema"))
        self._index(root, _ROOT)

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            # Up to draft 7, an `$id` beside a `$ref` does not count.
            uri = None if self._is_old_draft and "$ref" in value else value.get("$id")
            if isinstance(uri, str) and not uri.startswith("#"):
                base = _absolute(base, uri).rstrip("#")
                self._named.setdefault(base, value)
            self._bases[id(value)] = base
            # Jackson and draft 4 name a schema with `id`, and draft 7 writes an anchor as an `$id`.
            for keyword, prefix in (("$anchor", "#"), ("$id", ""), ("id", "")):
                if isinstance(name := value.get(keyword), str):
                    self._named.setdefault(_absolute(base, prefix + name), value)
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                self._index(inner, base)

    def target(self, schema: Schema) -> Any:
        """Of the schema's `$ref`, or None."""
        uri = _absolute(self._bases[id(schema)], schema["$ref"])
        document, _, fragment = uri.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(uri)
        found = at_pointer(self._named.get(document), fragment)
        # Some generators give each definition an `$id`, and still point from the root.
        if found is None and schema["$ref"].startswith("#"):
            return at_pointer(self._root, fragment)
        return found
