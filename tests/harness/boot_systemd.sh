#!/usr/bin/env bash
# Becomes systemd, as pid 1 of fresh namespaces, in a root that shares nothing writable with the
# machine but the test's own directory.
# usage: boot_systemd.sh HOST_DIRECTORY PREFIXES TEST_DIRECTORY
set -euo pipefail
own=$1 prefix=$2 shared=$3
root=$own/root

mount -t tmpfs -o mode=755 none "$root"
mkdir -p "$root"/{dev,etc,machine,proc,run,sys,tmp,usr,var/lib,var/tmp} "$root$shared"
chmod 1777 "$root/tmp"
ln -s usr/{bin,lib,lib64,sbin} "$root"
mount -t overlay -o "lowerdir=$prefix:/usr" overlay "$root/usr"
mount --bind "$own/etc" "$root/etc"
mount --bind "$shared" "$root$shared"
mount -t proc none "$root/proc"
mount --bind -o ro "$root/proc/sys" "$root/proc/sys"
mount -t sysfs -o ro none "$root/sys"
mount -t cgroup2 none "$root/sys/fs/cgroup"
mount -t tmpfs -o mode=755 none "$root/run"
mount -t tmpfs -o mode=755 none "$root/dev"
for device in full null random tty urandom zero; do cp -a "/dev/$device" "$root/dev"; done
mkdir "$root"/dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 none "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
: >"$root/dev/console"

cd "$root"
pivot_root . machine
umount --lazy /machine
systemd-sysusers ddprun.conf

# Without these it can touch neither the clock, the kernel nor devices.
dropped=-sys_time,-sys_module,-sys_boot,-sys_rawio,-syslog,-mknod,-net_admin
dropped+=,-audit_control,-audit_read,-audit_write
exec setpriv --bounding-set="$dropped" env -i container=test SYSTEMD_UNIT_PATH=/etc/units \
  SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none \
  /usr/lib/systemd/systemd --system --unit=systemd-journald.service
