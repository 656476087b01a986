"""ExecuTorch's example operator, without C++: call it, check it, and export a model that uses it."""

import numpy as np
import torch

import fastk as fk


@fk.custom_op("my_ops::mul4.out(Tensor input, *, Tensor(a!) output) -> Tensor(a!)", dtypes=[np.float32])
def mul4(input):
    return input * 4


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.my_ops.mul4(x)


if __name__ == "__main__":
    x = torch.arange(3.0)
    print(mul4(x, output=torch.empty(3)))
    mul4.register_torch()
    print(torch.library.opcheck(torch.ops.my_ops.mul4.default, (x,)))
    print(torch.export.export(Model(), (x,)).graph)
