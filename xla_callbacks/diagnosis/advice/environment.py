"""Advice on environment variables."""

from xla_callbacks.diagnosis.advice.catalogue import Advice, Untestable

UNSET_DEBUGGING = Advice("unset_debugging", "unset {target} when you are not debugging")
REMOVE_DUMP_FLAG = Advice("remove_dump_flag", "take --xla_dump_to out of {target} when you are not debugging")
USE_COMPILATION_CACHE = Advice(
    "use_compilation_cache",
    "call torch_xla.runtime.initialize_cache(path) before the first computation, with a path for each process; "
    "a single process can set {target} instead",
    untestable=Untestable.NEEDS_HARDWARE,  # the CPU backend writes a cache, but cannot load it
)
PRELOAD_TCMALLOC = Advice(
    "preload_tcmalloc",
    "install it (libtcmalloc-minimal4 on Debian and Ubuntu), and compare a run with {target}={value}",
    untestable=Untestable.NEEDS_HARDWARE,
)
