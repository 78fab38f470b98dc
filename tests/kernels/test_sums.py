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
            sums.SpanMean(parts, start, end)(counts)
    assert all(torch.equal(one, expected) for one in [mean, *parts])


def test_a_span_outside_its_vectors_is_refused():
    with pytest.raises(ValueError, match="within"):
        sums.SpanMean([torch.zeros(4), torch.zeros(3)], 0, 4)
