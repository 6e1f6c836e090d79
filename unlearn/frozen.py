"""An immutable mapping that, unlike MappingProxyType, can be pickled."""

from collections.abc import Iterable, Iterator, Mapping


class FrozenMapping[Key, Item](Mapping[Key, Item]):
    def __init__(self, items: Mapping[Key, Item] | Iterable[tuple[Key, Item]] = ()) -> None:
        self._items: dict[Key, Item] = dict(items)

    def __getitem__(self, key: Key) -> Item:
        return self._items[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._items})"
