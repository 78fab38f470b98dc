import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi.kernels import library, sums

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the native library")


@pytest.mark.parametrize("isa", library.instruction_sets())
@given(
    size=st.sampled_from([1, 33, 1024, 2500]),
    counts=st.lists(st.sampled_from([0, 1, 3, 64, 64, 1000]), min_size=1, max_size=5).filter(any),
)
def test_every_way_gives_the_float64_mean_bit_for_bit(isa, size, counts):
    torch.manual_seed(size)
    parts = [torch.randn(size) * (1e30 if count else torch.nan) for count in counts]
    used = [(part.clone(), count) for part, count in zip(parts, counts, strict=True) if count]
    expected = (sum(part.double() * count for part, count in used) / sum(counts)).float()
    total, mean = torch.full((size,), torch.nan).double(), torch.empty(size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPG_MPI_ISA", isa)
        for index, (part, count) in enumerate(used):
            sums.add(total, part, count, first=index == 0)
        sums.divide(total, sum(counts), mean)
        for start, end in (0, size // 3), (size // 3, size):
            span = sums.Span(
                [(part, part.double() * n) for part, n in zip(parts, counts, strict=True)], start, end
            )
            span.weigh([(count, count == 64) for count in counts])
            span.mean_in_place()
    assert all(torch.equal(one, expected) for one in [mean, *parts])


def test_a_span_outside_its_vectors_is_refused():
    with pytest.raises(ValueError, match="within"):
        sums.Span([(torch.zeros(size), torch.zeros(size).double()) for size in (4, 3)], 0, 4)


@given(st.lists(st.none() | st.lists(st.floats(width=32), max_size=20), max_size=4))
def test_packing_joins_the_gradients_and_finds_their_largest(lists):
    grads = [None if numbers is None else torch.tensor(numbers) for numbers in lists]
    expected = torch.cat([torch.zeros(1), *(torch.full((3,), -0.0) if g is None else g for g in grads)])
    flat = torch.ones(len(expected) - 1)
    largest = sums.packer(grads, [3 if grad is None else len(grad) for grad in grads], flat)()
    assert torch.equal(flat.view(torch.int32), expected[1:].view(torch.int32))
    assert largest == pytest.approx(float(expected.abs().max()), 0, 0, nan_ok=True)
