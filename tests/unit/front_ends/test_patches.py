import copy
import gc
import pickle
import weakref

import pytest

from xla_callbacks.base.patches import Patches


class Owner:
    def name(self):
        return "plain"


def shout(original):
    return original().upper()


def exclaim(original):
    return original() + "!"


def test_patches_may_be_undone_in_any_order():
    owner, first, second = Owner(), Patches(), Patches()
    first.wrap(owner, "name", shout)
    second.wrap(owner, "name", exclaim)
    assert owner.name() == "PLAIN!"
    first.undo()
    assert owner.name() == "plain!"
    second.undo()
    assert vars(owner) == {}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda owner: pickle.loads(pickle.dumps(owner))])
def test_a_copy_of_the_owner_has_the_plain_method(duplicate):
    owner = Owner()
    Patches().wrap(owner, "name", shout)
    assert (duplicate(owner).name(), owner.name()) == ("plain", "PLAIN")


def test_a_patch_does_not_keep_its_owner_alive():
    owner, patches = Owner(), Patches()
    patches.wrap(owner, "name", shout)
    reference = weakref.ref(owner)
    gc.disable()
    try:
        del owner
        assert reference() is None
    finally:
        gc.enable()
