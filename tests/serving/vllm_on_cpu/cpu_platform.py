from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # Selects the model runner that needs no Triton.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "vllm_on_cpu.worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        super().check_and_update_config(config)
