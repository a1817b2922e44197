"""Secrets that open nothing, made as the tests run so that no file holds one."""

import random
import string


def made_up(length=32, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(letters, k=length))
