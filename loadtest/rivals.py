"""The benchmark's nginx, HAProxy and static webhook, each tuned for one core and keep-alive."""

import os
from collections.abc import Iterable

# Left to OpenSSL's defaults, the cost of a handshake would depend on the machine's settings.
GROUP = "X25519"


def nginx(port: int, upstream: int, buffering: str) -> str:
    """One process, no log, and bodies never on disk. `buffering` is `on` or `off`."""
    temporary = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"""
{"user root root;" if os.geteuid() == 0 else ""}
daemon off; master_process off; pid {port}.pid; error_log stderr;
events {{ worker_connections 2048; }}
http {{
  access_log off; tcp_nodelay on; {temporary}
  keepalive_requests 100000000; keepalive_timeout 120s;
  client_max_body_size 32m; client_body_buffer_size {"16m" if buffering == "on" else "64k"};
  upstream webhook {{ server 127.0.0.1:{upstream}; keepalive 512; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate tls.crt; ssl_certificate_key tls.key;
    ssl_ecdh_curve {GROUP}; proxy_ssl_conf_command Groups {GROUP};
    location / {{
      proxy_pass https://webhook; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_request_buffering {buffering};
    }}
  }}
}}
"""


def haproxy(port: int, tuning: str, behaviour: str) -> str:
    return f"""
global
  nbthread 1
  maxconn 2048
  {tuning}
defaults
  mode http
  timeout connect 5s
  timeout client 120s
  timeout server 120s
listen main
  bind 127.0.0.1:{port} ssl crt pair.pem curves {GROUP}
  {behaviour}
"""


def haproxy_fallback(port: int, upstream: int) -> str:
    """The nearest thing to a peer: it reads the uid and the namespace, and allows one namespace on a failure."""
    tuning = "tune.pool-low-fd-ratio 90\n  tune.pool-high-fd-ratio 95\n  tune.bufsize 1100000"
    allow = '{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"%[var(txn.uid)]","allowed":true}}'
    steps = [
        "option http-buffer-request",
        "http-request set-var(txn.uid) req.body,json_query('$.request.uid')",
        "http-request set-var(txn.namespace) req.body,json_query('$.request.namespace')",
        *(
            f"http-error status {status} content-type application/json lf-string '{allow}'"
            for status in (502, 503, 504)
        ),
        "http-response deny if { status ge 500 }",
        "http-after-response set-status 200 if { status ge 500 } { var(txn.namespace) -m str shop }",
        "http-reuse always",
        f"server webhook 127.0.0.1:{upstream} ssl verify none",
    ]
    return haproxy(port, tuning, "\n  ".join(steps))


def static_webhook(port: int, answers: Iterable[str], largest: int = 2 << 20) -> str:
    """Like a real webhook, it reads the whole review before it answers /NAME with NAME.json. /hang hangs."""
    answer = "http-request return status 200 content-type application/json file"
    steps = [f"{answer} {name}.json if {{ path /{name} }}" for name in answers]
    steps = [
        "http-request wait-for-body time 10s",
        *steps,
        "http-request tarpit if { path /hang }",
        "timeout tarpit 1m",
    ]
    return haproxy(port, f"tune.bufsize {largest}", "\n  ".join(steps))
