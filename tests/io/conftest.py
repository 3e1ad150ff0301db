import pytest


@pytest.fixture
def put(tmp_path):
    """Write a file under the test's folder, byte for byte, and return its path."""

    def put(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return put


@pytest.fixture
def rows():
    """A table as plain rows: image id, class name or label, score if any, and box."""

    def rows(table):
        scores = (
            [[score] for score in table.scores.tolist()] if hasattr(table, "scores") else [[]] * len(table)
        )
        columns = zip(table.image.tolist(), table.labels.tolist(), scores, table.boxes.tolist(), strict=True)
        return [
            (table.images.ids[image], table.classes.names.get(label, label), *score, box)
            for image, label, score, box in columns
        ]

    return rows
