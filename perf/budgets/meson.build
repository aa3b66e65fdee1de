# The programs of `./dev budgets`.
executable('budgets-core', 'core.cpp', dependencies: tensorwire_dep, build_by_default: false)
