# The programs come finished, so nothing may strip or compile them. RHEL 7 cannot read zstd.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: ddprun
Version: %{release_version}
Release: 1
Summary: Multi-node launcher for distributed training
License: Unspecified
AutoReqProv: no
Requires: glibc >= 2.17

%description
Starts one worker per GPU on each node, as torchrun does. When a job fails,
every node names the same root cause and no process is left behind.

%install
mkdir -p "%{buildroot}"
cp -r "%{tree}" "%{buildroot}/usr"
gzip -9n "%{buildroot}/usr/share/man/man1/ddprun.1"

%post -f %{postinst}

%files
/usr/bin/*
/usr/include/ddprun
/usr/lib/cmake/ddprun
/usr/lib/ddprun
/usr/lib/systemd/*/*
/usr/lib/sysusers.d/*
/usr/libexec/ddprun
/usr/share/bash-completion/completions/*
/usr/share/doc/ddprun
/usr/share/man/man1/*
/usr/share/zsh/site-functions/*
