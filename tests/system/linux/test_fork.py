from tests.runtime.toy import in_new_process

SCRIPT = """
import os, weakref
from gearline.system.fork import after_fork

class Owner(dict):  # like a state, it has no hash
    def restart(self):
        print(self["name"], flush=True)

kept, dropped, table = Owner(name="kept"), Owner(name="dropped"), {"parent": 1}
for callback in kept.restart, dropped.restart, table.clear:
    after_fork(callback)
alive = weakref.ref(dropped)
del dropped
if not os.fork():
    print(table, flush=True)
    os._exit(0)
os.wait()
print(alive(), len(table))
"""


def test_only_a_child_calls_back_and_only_for_objects_that_are_still_in_use():
    assert in_new_process(SCRIPT).split() == ["kept", "{}", "None", "1"]
