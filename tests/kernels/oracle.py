"""The arithmetic in float64, written apart from the library."""

import torch

SIGNS = "0101111010101011111111001101100001111000000010011010000110111000"  # Element 0 first; 1 is minus.


def rotation():
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(6):
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), hadamard)
    return torch.tensor([1.0 - 2 * int(bit) for bit in SIGNS], dtype=torch.float64).diag() @ hadamard / 8


def convrot(group):
    matrix = step = (1 - 2 * torch.eye(4, dtype=torch.float64).flip(0)) / 2
    while len(matrix) < group:
        matrix = torch.kron(matrix, step)
    return matrix


def rotated(x, rotate):
    x = torch.nn.functional.pad(x.cpu().double(), (0, -x.shape[1] % 64))
    matrix = convrot(rotate) if rotate > 1 else rotation()
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(x.shape) if rotate else x


def assert_quantized(codes, scale, x, rotate, per_tensor=False):
    """Each scale is absmax / 127, and each code is the nearest, to fp32's rounding."""
    values = rotated(x, rotate)
    absmax = values.abs().amax(1)
    expected = (absmax.max().expand_as(absmax) if per_tensor else absmax) / 127
    assert codes.dtype == torch.int8 and codes.is_contiguous() and codes.shape == values.shape
    assert scale.dtype == torch.float32 and scale.is_contiguous()
    assert codes.device == scale.device == x.device
    slack = 2 if x.is_cuda else 1  # Tensor cores truncate their sums, which doubles each addition's error.
    torch.testing.assert_close(scale.cpu().double(), expected, rtol=2e-6 * slack, atol=0)
    assert (codes.cpu() - (values / expected[:, None]).nan_to_num()).abs().max() <= 0.5 + 0.0005 * slack


def product(a, a_scale, b, b_scale, bias, dtype):
    """The exact integer product, then the fp32 steps that every backend must take to the bit."""
    exact = a.cpu().double() @ b.cpu().double().T
    out = (a_scale.cpu()[:, None] * b_scale.cpu()[None, :]) * exact.float()
    return (out if bias is None else out + bias.cpu().float()).to(dtype)


def operands(m, n, k, device, bias=torch.float32):
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
    a_scale, b_scale = (torch.rand(rows, device=device) / 100 for rows in (m, n))
    return a, a_scale, b, b_scale, None if bias is None else torch.randn(n, device=device).to(bias)
