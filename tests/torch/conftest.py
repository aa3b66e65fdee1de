"""Tests of the installed tensorwire_torch. `./dev test torch` runs them."""

import pytest

pytest.register_assert_rewrite("workers")
