import mmap

from gearline.system import memory
from gearline.system.linux import proc


def test_fields_end_with_the_first_processor(tmp_path):
    (path := tmp_path / "cpuinfo").write_text("model\t: 1\nmodel name : a: b\npower:\n\nmodel\t: 2\n")
    assert proc.fields(str(path)) == {"model": "1", "model name": "a: b", "power": ""}


def test_mappings_name_their_files_and_say_which_are_shared(tmp_path):
    (path := tmp_path / "two  words").write_bytes(bytes(100))
    with path.open("rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    ((span, shared),) = [(span, shared) for span, shared, name in proc.mappings() if name == str(path)]
    assert shared
    assert memory.shared_mapping(view) == span
    assert memory.shared_mapping(memory.allocate(100)) is None
