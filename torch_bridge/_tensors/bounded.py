"""Bounds the tables that calls look up. They stay plain dicts, since an LRU cache would slow every lookup."""


def remember[Key, Value](table: dict[Key, Value], key: Key, value: Value, most: int) -> Value:
    """Adds an entry and returns its value. A table that has the `most` entries is emptied first."""
    if len(table) >= most:
        table.clear()
    table[key] = value
    return value
