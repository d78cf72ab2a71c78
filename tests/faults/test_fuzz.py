import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.faults.fuzzing import TARGETS, Target

seeded = settings(
    max_examples=int(os.environ.get("UNSHARD_FUZZ_EXAMPLES", "150")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-2, 40) | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dict", "tuple", "tensor", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_bytes_raise_only_unshard_errors(samples, tmp_path, name):
    target = Target(samples, name, tmp_path)
    assert target(target.seed)

    @seeded
    @given(st.randoms(use_true_random=True), st.integers(1, 3))
    def check(generator, edits):
        data = bytearray(target.seed)
        for _ in range(edits):
            at, other = generator.randrange(len(data)), generator.randrange(len(data))
            length = generator.choice([1, 1, 1, 2, 8])
            data[at : at + length] = generator.choice([generator.randbytes(length), data[other : other + length], b""])
        target(bytes(data))

    check()


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(value)


@pytest.mark.parametrize("name", ["own record", "index", "manifest"])
def test_any_value_in_any_place_of_a_document_raises_only_unshard_errors(samples, tmp_path, name):
    target = Target(samples, name, tmp_path)

    @seeded
    @given(st.randoms(use_true_random=True), ANY_JSON)
    def check(generator, value):
        document = json.loads(target.seed)
        holder, key = generator.choice(list(places(document)))
        holder[key] = value
        target(json.dumps(document, separators=(",", ":")).encode())

    check()
