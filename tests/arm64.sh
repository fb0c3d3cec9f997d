#!/bin/sh
# Runs pytest with the given arguments on an emulated arm64 processor. On an x86-64 Debian it
# unpacks QEMU, Debian's arm64 Python and the locked wheels into out/arm64, and installs nothing.
set -eu
cd "$(dirname "$0")/.."
project=$PWD
folder=$project/out/arm64

unpack_python() {
    mkdir -p apt/lists/partial apt/archives/partial apt/empty root
    touch apt/status
    mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | head -n 1)
    keys=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [arch=arm64 signed-by=$keys] $mirror trixie main" >apt/sources.list
    cat >apt/apt.conf <<END
APT { Architecture "arm64"; Install-Recommends "false"; };
#clear APT::Architectures;
APT::Architectures { "arm64"; };
Acquire::Languages "none";
Dir::Cache "$folder/apt";
Dir::Etc { sourcelist "$folder/apt/sources.list"; sourceparts "$folder/apt/empty"; };
Dir::State { lists "$folder/apt/lists"; status "$folder/apt/status"; };
END
    apt-get -qq -c apt/apt.conf update
    apt-get -qq -c apt/apt.conf install --download-only python3.13 libstdc++6 libgomp1
    find apt/archives -name '*.deb' -exec dpkg --extract {} root ';'
    ln -sfn usr/lib root/lib
}

unpack_qemu() {
    apt-get -qq download qemu-user libcapstone4 liburing2
    find . -maxdepth 1 -name '*.deb' -exec dpkg --extract {} qemu ';'
}

mkdir -p "$folder"
[ -e "$folder/root/lib" ] || (cd "$folder" && unpack_python)
[ -e "$folder/qemu" ] || (cd "$folder" && unpack_qemu)
.tools/bin/uv export --quiet --frozen --no-dev --no-hashes --no-emit-project >"$folder/locked.txt"
.tools/bin/uv pip install --quiet --python .venv --target "$folder/site" --compile-bytecode \
    --python-platform aarch64-manylinux_2_28 --python-version 3.13 \
    --requirement "$folder/locked.txt" --editable . hypothesis mpmath pytest pytest-xdist

# The kernel cannot start an arm64 program by itself, so pytest's workers go through this too.
cat >"$folder/python" <<END
#!/bin/sh
export LD_LIBRARY_PATH="$folder/qemu/usr/lib/x86_64-linux-gnu"
export PYTHONPATH="$folder/site:$project/src" PYTENSOR_FLAGS=cxx= OPENBLAS_NUM_THREADS=1
exec "$folder/qemu/usr/bin/qemu-aarch64" -cpu neoverse-n1 -L "$folder/root" \
    "$folder/root/usr/bin/python3.13" "\$@"
END
chmod +x "$folder/python"
"$folder/python" -c 'import platform; assert platform.machine() == "aarch64"'
exec "$folder/python" -m pytest --dist worksteal --tx "$(nproc)*popen//python=$folder/python" "$@"
