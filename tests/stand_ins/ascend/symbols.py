"""C for every function of CANN that the wheel may call and that our sources do not define."""

import re
import subprocess

# The wheel puts these names together while it runs, or they end a longer string in its binary.
_NOT_FOUND_BY_NAME = {
    "aclDestroyAclOpExecutor",
    "aclSetCompileopt",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetSysParamOpt",
}
_HCCL_NOT_SUPPORTED = 5


def _names_in(data, pattern):
    return {name.decode() for name in re.findall(pattern, data)}


def other_functions(package, sources):
    """A kernel is logged, a call of HCCL fails, and anything else succeeds and does nothing."""
    libraries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    linked = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries])
    functions = _NOT_FOUND_BY_NAME | _names_in(linked, rb"(?m) ((?:acl|Hccl|Msprof|rt[A-Z])\w+)$")
    kernels = set()
    for library in libraries:  # Most are looked up by name, while the wheel runs.
        data = library.read_bytes()
        kernels |= _names_in(data, rb"(aclnn\w+?)GetWorkspaceSize")
        functions |= _names_in(data, rb"\0((?:aclrt|aclmdl|aclSet)[A-Za-z0-9]+)(?=\0)")
    for source in sources:
        functions -= _names_in(source.read_bytes(), rb"(?m)^\w[\w* ]* ((?:acl|Hccl)\w+)\(")

    lines = ["int stand_in_prepare_kernel(const char*);", "int stand_in_launch_kernel(const char*, void*);"]
    for name in sorted(functions):
        lines.append(f"int {name}() {{ return {_HCCL_NOT_SUPPORTED if name.startswith('Hccl') else 0}; }}")
    for name in sorted(kernels):
        lines += [
            f'int {name}GetWorkspaceSize() {{ return stand_in_prepare_kernel("{name}"); }}',
            f"int {name}(void* workspace, long bytes, void* executor, void* stream)",
            f'{{ return stand_in_launch_kernel("{name}", stream); }}',
        ]
    return "\n".join(lines)
