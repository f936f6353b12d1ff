"""The published models that embed or rerank, and texts for them."""

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Berlin is well known for its museums.",
    "The population of Paris is about two million.",
    "a",
    "  Größe, naïve CAFÉ; 東京の人口 🙂\r\n\tsecond line ",
    "def area(r):\n    return 3.14159 * r ** 2",
    "The river turned north below the mill, where the road left it. " * 8,
    "Tomatoes want sun, and water in the morning.",
]


def cosines(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    norms = np.linalg.norm(found, axis=-1) * np.linalg.norm(expected, axis=-1)
    return (found * expected).sum(axis=-1) / norms


def vectors_in(reply):
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return np.array([item["embedding"] for item in reply["data"]], np.float32)


def scores_in(reply):
    """In the order of the documents."""
    results = sorted(reply["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results])
