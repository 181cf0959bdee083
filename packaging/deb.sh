#!/usr/bin/env bash
# Makes the .deb from what `make package` has installed under FOLDER/debian/llmx.
#
# usage: packaging/deb.sh FOLDER VERSION OUT_FOLDER
set -euo pipefail
umask 022
command -v dpkg-shlibdeps > /dev/null || { echo 'error: make package needs dpkg-dev' >&2 && exit 1; }
control=$(realpath "$(dirname "$0")/control") version=$2 out=$(realpath "$3")
maintainer="${DEBFULLNAME:-The llmx authors} <${DEBEMAIL:-llmx@packages.invalid}>"
cd "$1"
root=debian/llmx usr=debian/llmx/usr

printf 'llmx (%s) unstable; urgency=medium\n\n  * Version %s.\n\n -- %s  %s\n' \
    "$version" "$version" "$maintainer" "$(date -R ${SOURCE_DATE_EPOCH:+-d "@$SOURCE_DATE_EPOCH"})" > debian/changelog
template=$(< "$control")
echo "${template/@MAINTAINER@/"$maintainer"}" > debian/control

# Debian's places for these.
mv $usr/share/zsh/{site-functions,vendor-completions}
mv $usr/share/doc/llmx/{LICENSE,copyright}
gzip -9n < debian/changelog > $usr/share/doc/llmx/changelog.gz

# The CPU programs work without CUDA, so what only the GPU's need is suggested and not required.
cpu=($usr/libexec/llmx/llmx{,-cpu} $usr/bin/train_gpt2 $usr/lib/libllmx_{,model_}cpu.so)
[[ ! -e $usr/libexec/llmx/llmx-arrow ]] || cpu+=($usr/libexec/llmx/llmx-arrow)
mapfile -t gpu < <(find $usr -type f \( -name '*cuda' -o -name '*cu' -o -name '*cuda.so' \))
strip --strip-unneeded --remove-section=.comment "${cpu[@]}" "${gpu[@]}"
mkdir $root/DEBIAN
dpkg-shlibdeps --warnings=0 --ignore-missing-info -dDepends "${cpu[@]}" -dSuggests "${gpu[@]}"
cublas=
if ((${#gpu[@]} > 0)); then # NVIDIA's packages and Debian's provide these names
    major=$(objdump -p $usr/libexec/llmx/llmx-cuda | sed -n 's/.*NEEDED *libcublasLt\.so\.//p')
    cublas="libcublas.so.$major | libcublaslt$major"
    [[ $(objdump -p $usr/libexec/llmx/llmx-cuda) != *libnccl* ]] || cublas+=", libnccl2"
fi
printf 'cuda:Suggests=%s\nshlibs:Suggests?=\n' "$cublas" | cat - debian/substvars > debian/all-substvars

echo 'activate-noawait ldconfig' > $root/DEBIAN/triggers
(cd $root && find usr -type f -print0 | sort -z | xargs -0 md5sum > DEBIAN/md5sums)
dpkg-gencontrol -P$root -Tdebian/all-substvars
dpkg-deb --root-owner-group -Zgzip --build $root "$out"
