"""The real torch-npu wheel, over a CANN and an HCCL that compute nothing."""
