"""A plug-in with which vLLM's own wheel runs on a CPU, for which it has no kernels.

The scheduler, the workers, the models and the loaders stay vLLM's. No weight is repacked here.
"""


def platform():
    return "vllm_on_cpu.cpu_platform.Platform"
