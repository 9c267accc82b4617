import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_gives_the_stored_row_or_zeros_for_any_other_id(kernels, reference, dtype):
    table = (torch.randn(70, 19) * torch.logspace(-7, 3, 19)).to(dtype)
    tokens = torch.tensor([*range(100, 170), 99, 170, -1, 2**31 - 1], dtype=torch.int32)
    for path in (kernels, reference):
        out = torch.full((len(tokens), 19), torch.nan)
        path.embed(tokens, path.pack([table]), 100, out)
        assert torch.equal(out, torch.cat([table.float(), torch.zeros(4, 19)]))
