# shellcheck shell=bash disable=SC2034,SC2154
# Finds and installs what ./dev needs. Sourced by ./dev, with which it shares variables.

library_packages=(g++ meson ninja-build pkg-config libuv1-dev libfmt-dev libibverbs-dev
  librdmacm-dev libsodium-dev libssl-dev)
command_packages=(libcli11-dev nlohmann-json3-dev)
test_packages=(libgtest-dev libgmock-dev python3)
# What scripts/soft-rdma.sh needs.
guest_packages=(qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers)

# The virtual environment of the pinned Python tools.
tools=$build_root/tools

have_program() {
  command -v "$1" >/dev/null
}

have_module() {
  pkg-config --exists "$1" 2>/dev/null
}

# Looks for what a Debian package provides, so that a copy from anywhere else counts too.
have_package() {
  case $1 in
    binutils) have_program nm ;;
    busybox-static) have_program busybox && ! ldd "$(command -v busybox)" &>/dev/null ;;
    g++) [[ -n ${CXX:-} ]] || have_program c++ ;;
    g++-aarch64-linux-gnu) have_program aarch64-linux-gnu-g++ ;;
    ibverbs-providers) compgen -G '/etc/libibverbs.d/*.driver' >/dev/null ;;
    iproute2) have_program rdma ;;
    libclang-rt-dev)
      compgen -G "$(clang++ -print-resource-dir 2>/dev/null)/lib/*/libclang_rt.fuzzer*" >/dev/null
      ;;
    libcli11-dev) have_module CLI11 ;;
    libfmt-dev) have_module fmt ;;
    libgmock-dev) have_module gmock ;;
    libgtest-dev) have_module gtest ;;
    libibverbs-dev) have_module libibverbs ;;
    librdmacm-dev) have_module librdmacm ;;
    libsodium-dev) have_module libsodium ;;
    libssl-dev) have_module openssl ;;
    libtensorpipe-dev) "${CXX:-c++}" -E -xc++ -include tensorpipe/config.h /dev/null &>/dev/null ;;
    libucx-dev) have_module ucx ;;
    libuv1-dev) have_module libuv ;;
    nftables) have_program nft ;;
    llvm) have_program llvm-symbolizer ;;
    ninja-build) have_program ninja ;;
    nlohmann-json3-dev) have_module nlohmann_json ;;
    perftest) have_program ib_read_bw ;;
    qemu-system-x86) have_program qemu-system-x86_64 ;;
    qemu-user) have_program qemu-aarch64 ;;
    ucx-utils) have_program ucx_perftest ;;
    util-linux) have_program nsenter && have_program setpriv ;;
    python3-dev)
      [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]
      ;;
    python3-venv) python3 -c 'import ensurepip, venv' 2>/dev/null ;;
    *) have_program "$1" ;;
  esac
}

# in_turn NAME COMMAND...: CI runs several ./dev at once, and two must not install the same thing.
in_turn() {
  {
    flock 9
    "${@:2}"
  } 9>"$build_root/.$1.lock"
}

# need PACKAGE...: installs the missing ones with apt, or lists them and exits.
need() {
  in_turn packages install_packages "$@"
}

install_packages() {
  local package missing=() as_root=() updated=$build_root/.apt-updated
  for package in "$@"; do
    have_package "$package" || missing+=("$package")
  done
  [[ ${#missing[@]} -gt 0 ]] || return 0

  have_program apt-get ||
    die "install these packages (the names are Debian's), then run this again: ${missing[*]}"
  if [[ $EUID -ne 0 ]]; then
    have_program sudo || die "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
  if [[ -z $(find "$updated" -mmin -60 2>/dev/null) ]]; then
    if "${as_root[@]}" apt-get update -qq; then
      touch "$updated"
    else
      # One stale source fails the update, and need not stop the installation.
      say "apt-get update failed; trying the lists at hand"
    fi
  fi
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=120 "${missing[@]}"
}

# need_environment FOLDER REQUIREMENT...: a virtual environment that holds exactly these. It is made
# by $interpreter, or else by python3. With $inherit, it sees that interpreter's packages too.
need_environment() {
  in_turn "${1##*/}" make_environment "$@"
}

make_environment() {
  local folder=$1 stamp="${interpreter:-} ${*:2}"
  shift
  [[ $(cat "$folder/requirements" 2>/dev/null) != "$stamp" ]] || return 0
  [[ -n ${interpreter:-} ]] || need python3 python3-venv
  say "installing with pip, into $folder: $*"
  "${interpreter:-python3}" -m venv --clear ${inherit:+--system-site-packages} "$folder"
  "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
  echo "$stamp" >"$folder/requirements"
}

need_python_tools() {
  local requirements
  mapfile -t requirements <"$root/scripts/requirements.txt"
  need_environment "$tools" "${requirements[@]}"
}

# need_build_tools [PACKAGE...]: what the library needs, and these.
need_build_tools() {
  need "${library_packages[@]}" "$@"
  need_cuda_headers
  # Ubuntu 22.04 packages a Meson that is too old.
  if [[ $(meson --version) == 0.* ]]; then
    need_environment "$build_root/meson" meson==1.0.1
    PATH=$build_root/meson/bin:$PATH
  fi
}
