#!/bin/sh
# Runs pytest with the given arguments on an emulated arm64 processor. On an x86-64 Debian it
# unpacks QEMU, Debian's arm64 Python and the locked wheels into out/arm64, and installs nothing.
set -eu
cd "$(dirname "$0")/.."
project=$PWD
folder=$project/out/arm64

# Unpacks packages of Debian 13 for the architecture $1 into a folder of that name.
unpack() {
    architecture=$1 apt=$folder/apt-$1
    shift
    mkdir -p "$apt/lists/partial" "$apt/archives/partial" "$apt/empty"
    touch "$apt/status"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | head -n 1)
    keys=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [arch=$architecture signed-by=$keys] $mirror trixie main" >"$apt/sources.list"
    cat >"$apt/apt.conf" <<END
APT { Architecture "$architecture"; Install-Recommends "false"; };
#clear APT::Architectures;
APT::Architectures { "$architecture"; };
Acquire::Languages "none";
Dir::Cache "$apt";
Dir::Etc { sourcelist "$apt/sources.list"; sourceparts "$apt/empty"; };
Dir::State { lists "$apt/lists"; status "$apt/status"; };
END
    apt-get -qq -c "$apt/apt.conf" update
    apt-get -qq -c "$apt/apt.conf" install --download-only "$@"
    find "$apt/archives" -name '*.deb' -exec dpkg --extract {} "$folder/$architecture" ';'
    ln -sfn usr/lib "$folder/$architecture/lib"
}

[ -e "$folder/arm64/lib" ] || unpack arm64 python3.13 libstdc++6 libgomp1
# This QEMU is linked statically, so it runs on an older Debian too.
[ -e "$folder/amd64/lib" ] || unpack amd64 qemu-user
.tools/bin/uv export --quiet --frozen --no-dev --no-hashes --no-emit-project >"$folder/locked.txt"
.tools/bin/uv pip install --quiet --python .venv --target "$folder/site" --compile-bytecode \
    --python-platform aarch64-manylinux_2_28 --python-version 3.13 \
    --requirement "$folder/locked.txt" --editable . hypothesis mpmath pytest pytest-xdist

# The kernel cannot start an arm64 program by itself, so pytest's workers go through this too.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONPATH="$folder/site:$project/src" PYTENSOR_FLAGS=cxx= OPENBLAS_NUM_THREADS=1
exec "$folder/amd64/usr/bin/qemu-aarch64" -cpu neoverse-n1 -L "$folder/arm64" \
    "$folder/arm64/usr/bin/python3.13" "\$@"
END
chmod +x "$folder/python"
"$folder/python" -c 'import platform; assert platform.machine() == "aarch64"'
exec "$folder/python" -m pytest --dist worksteal --tx "$(nproc)*popen//python=$folder/python" "$@"
