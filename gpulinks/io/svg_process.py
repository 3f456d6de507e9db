"""A script that renders the SVG document on standard input to PNG on standard output, under resource limits.

Its arguments are the directory that contains `resvg_py`, the CPU seconds and the bytes of address space. It imports
nothing else, so that it starts quickly.
"""

import resource
import sys

INVALID_DOCUMENT_STATUS = 65


def render_document(library_directory: str, cpu_seconds: int, memory_bytes: int) -> None:
    for kind, limit in (
        (resource.RLIMIT_CPU, cpu_seconds),
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_CORE, 0),
    ):
        hard_limit = resource.getrlimit(kind)[1]
        if sys.platform == "linux" or kind != resource.RLIMIT_AS:  # macOS rejects RLIMIT_AS.
            resource.setrlimit(kind, (limit if hard_limit < 0 else min(limit, hard_limit), hard_limit))
    sys.path.append(library_directory)
    import resvg_py

    try:
        # No relative path resolves in `resources_dir`.
        png = resvg_py.svg_to_bytes(sys.stdin.buffer.read().decode(), dpi=96, resources_dir="/dev/null")
    except BaseException as error:  # A panic in Rust is not an `Exception`.
        print(error, file=sys.stderr)
        sys.exit(INVALID_DOCUMENT_STATUS)
    sys.stdout.buffer.write(png)


if __name__ == "__main__":
    render_document(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
