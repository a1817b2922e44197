#!/usr/bin/env bash
# Installs, from Debian, whichever of the programs that the tests drive are missing.
set -euo pipefail
packages=(slurmctld slurmd slurm-client slurmdbd mariadb-server munge iproute2 openssh-server openmpi-bin chromium qemu-user)
missing=()
for package in "${packages[@]}"; do
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
  # The tests start private copies of the daemons, so installing must not start any.
  policy=/usr/sbin/policy-rc.d
  if [[ ! -e $policy ]]; then
    printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy
    trap 'rm $policy' EXIT
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
fi
