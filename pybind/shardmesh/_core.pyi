from shardmesh._stubs.adapters import *  # noqa: F403
from shardmesh._stubs.checkpoints import *  # noqa: F403
from shardmesh._stubs.creation import *  # noqa: F403
from shardmesh._stubs.jobs import *  # noqa: F403
from shardmesh._stubs.kernels import *  # noqa: F403
from shardmesh._stubs.kernels import _map_shards as _map_shards
from shardmesh._stubs.kernels import _PackageOptions as _PackageOptions
from shardmesh._stubs.kernels import _refuse_webgpu as _refuse_webgpu
from shardmesh._stubs.kernels import _write_digest as _write_digest
from shardmesh._stubs.layouts import *  # noqa: F403
from shardmesh._stubs.moves import *  # noqa: F403
from shardmesh._stubs.plans import *  # noqa: F403
from shardmesh._stubs.sync import *  # noqa: F403
from shardmesh._stubs.tensorflow import *  # noqa: F403
from shardmesh._stubs.tensors import *  # noqa: F403

__version__: str
