"""Where x86's `cpuid` instruction reports each feature that a target may have. The names are Linux's."""

EAX, EBX, ECX, EDX = range(4)

BITS = {  # by leaf, subleaf and register
    (1, 0, ECX): {
        "ssse3": 9, "fma": 12, "cx16": 13, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23, "osxsave": 27,
        "avx": 28, "f16c": 29,
    },
    (7, 0, EBX): {
        "bmi1": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, ECX): {"avx512_vnni": 11},
    (7, 0, EDX): {"amx_bf16": 22, "amx_tile": 24, "amx_int8": 25},
    (7, 1, EAX): {"avx_vnni": 4, "avx512_bf16": 5},
    (0x80000001, 0, ECX): {"abm": 5},
}  # fmt: skip

# The bits of XCR0 that say that the system saves a feature's registers. `XGETBV` is a function that returns it.
STATE = {"avx": 0x6, "avx512f": 0xE0, "amx_tile": 0x60000}
XGETBV = bytes.fromhex("31c9 0f01d0 c3")

AMX_REQUEST = 158, 0x1023, 18  # Linux's system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
