#!/bin/sh
# Unpacks qemu, Debian's arm64 Python and halfmax's aarch64 dependencies into a folder, and writes FOLDER/python.
# It needs Debian or a derivative with arm64 packages, but not root, and changes nothing outside the folder.
# Usage: install_arm.sh FOLDER HOST_PYTHON
set -eu
mkdir -p "$1"
folder=$(realpath "$1")

# apt-get with a package database of its own, for the architecture $1.
apt_for() {
    state="$folder/apt/$1"
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    architecture=$1
    shift
    apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o Dir::State="$state" \
        -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o APT::Sandbox::User="$(id -un)" "$@"
}

# Unpacks packages for the architecture $1, with their dependencies, into the subfolder $2.
unpack() {
    architecture=$1 destination="$folder/$2"
    shift 2
    apt_for "$architecture" update || echo "Going on with the package lists that could be fetched." >&2
    apt_for "$architecture" install --download-only --no-install-recommends "$@"
    for package in "$folder/apt/$architecture"/archives/*.deb; do
        dpkg-deb --extract "$package" "$destination"
    done
}

unpack "$(dpkg --print-architecture)" qemu qemu-user-static
unpack arm64 root python3 libstdc++6
rm -r "$folder/apt"

cat > "$folder/python" <<END
#!/bin/sh
PYTHONUSERBASE="$folder/site" exec "$folder/qemu/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$folder/root" \\
    "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"

version=$("$folder/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
requirements=$("$2" -m pip freeze | grep -iE '^(numpy|ml.dtypes|numba|llvmlite|platformdirs|psutil)==')
"$2" -m pip install --quiet --disable-pip-version-check --upgrade --no-compile --only-binary :all: \
    --target "$folder/site/lib/python$version/site-packages" --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 $requirements
