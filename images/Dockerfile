# How `mayfly image build RECIPE` builds a recipe in microVMs. The context is the recipe's folder.
# `images/recipe` does the same steps on the host.
FROM default
ARG DEBIAN_MIRROR PIP_INDEX_URL PIP_TRUSTED_HOST

RUN --mount=type=bind,target=/mnt/recipe <<'PACKAGES'
set -eu
[ -f /mnt/recipe/packages ] || exit 0
packages=$(sed '1s/^\xef\xbb\xbf//; s/#.*//' /mnt/recipe/packages | tr '\r,' '  ')
export DEBIAN_FRONTEND=noninteractive
set --
if [ -n "${DEBIAN_MIRROR:-}" ]; then
	echo "deb $DEBIAN_MIRROR bookworm main" >/tmp/mirror.list
	set -- -o Dir::Etc::SourceList=/tmp/mirror.list
fi
apt-get "$@" --error-on=any update
apt-get "$@" install --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io $packages
apt-get clean
rm -rf /var/lib/apt/lists/* /tmp/mirror.list
PACKAGES

RUN --mount=type=bind,target=/mnt/recipe <<'REST'
set -eu
cd /mnt/recipe
[ ! -f requirements ] || pip install --no-cache-dir --no-deps --only-binary :all: -r requirements
[ ! -f customize ] || sh -c "$(sed '1s/^\xef\xbb\xbf//; s/\r$//' customize)" customize /
REST
