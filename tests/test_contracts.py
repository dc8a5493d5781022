"""What every log and every index promises. A back end supplies only a fixture."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harvestry.access import Filter
from harvestry.events import Event
from harvestry.indexer import quantise
from harvestry.indexer.embedded import EmbeddedIndex
from harvestry.records import Chunk, Mark, digest

ALL = Filter(frozenset({"a", "b", "c"}))


@pytest.fixture
def log(home):
    return home._backends.log


@pytest.fixture
def new_index(tmp_path_factory):
    return lambda: EmbeddedIndex(tmp_path_factory.mktemp("index") / "1", create=True)


def test_events_come_in_order_until_acknowledged(log):
    log.append([Event("item", "source", version, "digest") for version in (1, 2, 3)])
    first = log.read(2)
    assert [event.version for event in first] == [1, 2] and log.read(2) == first
    assert [event.version for event in log.read(9, after=first[-1].offset)] == [3]
    log.acknowledge(first)
    assert [event.version for event in log.read(9)] == [3] and log.backlog() == 1


def chunk(number, text="apple", audience=("a",), source="s", author="Ada Okafor", time=None):
    marks = [Mark(0, "", author, "", time)]
    return Chunk(
        digest(number), source, "", "", list(audience), "", "", "", 0, f"{text} n{number}", marks, "en", "other"
    )


def vector(number):
    return quantise(np.random.default_rng(number).normal(size=16).astype(np.float32))


def put(index, chunks, gone=()):
    index.write(chunks, {c.key: vector(int(c.text.rpartition("n")[2])) for c in chunks}, gone)
    index.close()


def test_writes_can_be_repeated(new_index):
    index = new_index()
    put(index, [chunk(1), chunk(2, "pear")])
    before = index.by_words([["pear"]], ALL, 9)
    put(index, [chunk(1), chunk(2, "pear")], gone=[digest(3)])
    assert index.by_words([["pear"]], ALL, 9) == before and len(index.by_vector(vector(1), ALL, 9)) == 2
    put(index, [], gone=[digest(1)])
    assert index.ids() == ({digest(2)}, {digest(2)})
    assert index.vectors([chunk(1).key, digest("other")]).keys() == {chunk(1).key}
    put(index, [chunk(1)])
    assert index.by_vector(vector(1), ALL, 1) == [(digest(1), pytest.approx(1, abs=0.01))]


def test_the_filter_comes_before_the_top_k(new_index):
    index = new_index()
    put(index, [*(chunk(n, "pear pear") for n in range(300)), chunk(300, "pear and much else", audience="b")])
    narrow = Filter(frozenset("b"))
    assert [id_ for id_, _ in index.by_words([["pear"]], narrow, 1) + index.by_vector(vector(0), narrow, 1)] == [
        digest(300)
    ] * 2


PRINCIPALS, TIMES = st.sets(st.sampled_from("abc"), min_size=1), st.none() | st.integers(-2, 2)
CHUNKS = st.lists(
    st.tuples(PRINCIPALS, st.sampled_from("st"), st.sampled_from(["Ada Okafor", "Åda Sato", ""]), TIMES), max_size=12
)
FILTERS = st.builds(
    Filter,
    PRINCIPALS.map(frozenset),
    st.sampled_from([None, "s"]),
    st.sampled_from([None, "ada", "Ada Sato", "?"]),
    st.none(),
    TIMES,
    TIMES,
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(CHUNKS, st.lists(FILTERS, min_size=10, max_size=10))
def test_both_legs_agree_with_the_filter(new_index, described, filters):
    index, chunks = new_index(), [chunk(n, "pear", *rest) for n, rest in enumerate(described)]
    put(index, chunks)
    for filter_ in filters:
        expected = {c.id for c in chunks if filter_.admits(c)}
        assert dict(index.by_words([["pear"]], filter_, 99)).keys() == expected
        assert dict(index.by_vector(vector(0), filter_, 99)).keys() == expected
