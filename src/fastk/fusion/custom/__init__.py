"""Custom operators in ExecuTorch's out-variant form."""
