# While the webhook is away, admit tenants' pods and workloads only if they meet the Pod Security
# baseline of Kubernetes 1.34. Set `namespaces` to your own, and add your own conditions, such as:
#
#   - expression: variables.containers.all(c, c.image.startsWith('registry.example.com/'))
#     message: images from other registries wait until the webhook is back
version: 1
upstream:
  url: https://127.0.0.1:9443
rules:
  - name: control-plane
    match: {preset: control-plane}
    timeout: 1s
    fallback: allow
  - name: baseline
    match:
      namespaces: ["team-*"]
      operations: [CREATE, UPDATE]
      apiGroups: ["", apps, batch]
      resources: [pods, pods/ephemeralcontainers, podtemplates, replicationcontrollers, deployments,
        replicasets, statefulsets, daemonsets, jobs, cronjobs]
    timeout: 2s
    fallback:
      action: allow
      recheck: true
      budget: {allows: 500, per: 1m}
      variables:
        - name: pod
          expression: |
            object.kind == 'Pod' ? object :
            object.kind == 'PodTemplate' ? object.template :
            object.kind == 'CronJob' ? object.spec.jobTemplate.spec.template :
            object.spec.template
        - name: containers
          expression: |
            variables.pod.spec.containers +
            variables.pod.spec.?initContainers.orValue([]) +
            variables.pod.spec.?ephemeralContainers.orValue([])
        # The security contexts of the pod and of each container.
        - name: contexts
          expression: |
            [variables.pod.spec.?securityContext.orValue({})] +
            variables.containers.map(c, c.?securityContext.orValue({}))
      require:
        - expression: |
            ['hostNetwork', 'hostPID', 'hostIPC'].all(key, !variables.pod.spec[?key].orValue(false))
          message: the host's namespaces are not allowed
        - expression: variables.contexts.all(s, !s.?privileged.orValue(false))
          message: privileged containers are not allowed
        - expression: variables.contexts.all(s, !s.?windowsOptions.?hostProcess.orValue(false))
          message: host processes are not allowed
        - expression: |
            variables.contexts.all(s, s.?capabilities.?add.orValue([]).all(name, name in [
              'AUDIT_WRITE', 'CHOWN', 'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'KILL', 'MKNOD',
              'NET_BIND_SERVICE', 'SETFCAP', 'SETGID', 'SETPCAP', 'SETUID', 'SYS_CHROOT']))
          message: only the default capabilities may be added
        - expression: variables.pod.spec.?volumes.orValue([]).all(v, !has(v.hostPath))
          message: hostPath volumes are not allowed
        - expression: variables.containers.all(c, c.?ports.orValue([]).all(p, p.?hostPort.orValue(0) == 0))
          message: host ports are not allowed
        - expression: |
            variables.containers.all(c,
              [?c.?livenessProbe, ?c.?readinessProbe, ?c.?startupProbe, ?c.?lifecycle.?postStart, ?c.?lifecycle.?preStop]
                .all(h, h.?httpGet.?host.orValue('') == '' && h.?tcpSocket.?host.orValue('') == ''))
          message: probes and hooks may not name a host
        - expression: |
            variables.contexts.all(s, s.?appArmorProfile.?type.orValue('Localhost') in ['RuntimeDefault', 'Localhost']) &&
            variables.pod.?metadata.?annotations.orValue({}).all(key,
              !key.startsWith('container.apparmor.security.beta.kubernetes.io/') ||
              variables.pod.metadata.annotations[key].matches('^(|runtime/default|localhost/.*)$'))
          message: AppArmor may not be switched off
        - expression: |
            variables.contexts.all(s,
              s.?seLinuxOptions.?user.orValue('') == '' && s.?seLinuxOptions.?role.orValue('') == '' &&
              s.?seLinuxOptions.?type.orValue('') in
                ['', 'container_t', 'container_init_t', 'container_kvm_t', 'container_engine_t'])
          message: an SELinux user, role or custom type is not allowed
        - expression: variables.contexts.all(s, s.?procMount.orValue('Default') == 'Default')
          message: /proc must stay masked
        - expression: |
            variables.contexts.all(s, s.?seccompProfile.?type.orValue('Localhost') in ['RuntimeDefault', 'Localhost'])
          message: seccomp may not be switched off
        - expression: |
            variables.pod.spec.?securityContext.?sysctls.orValue([]).all(s, s.name in [
              'kernel.shm_rmid_forced', 'net.ipv4.ip_local_port_range', 'net.ipv4.ip_local_reserved_ports',
              'net.ipv4.ip_unprivileged_port_start', 'net.ipv4.ping_group_range', 'net.ipv4.tcp_fin_timeout',
              'net.ipv4.tcp_keepalive_intvl', 'net.ipv4.tcp_keepalive_probes', 'net.ipv4.tcp_keepalive_time',
              'net.ipv4.tcp_rmem', 'net.ipv4.tcp_syncookies', 'net.ipv4.tcp_wmem'])
          message: only the safe sysctls are allowed
  - name: everything-else
    timeout: 2s
    fallback: deny
