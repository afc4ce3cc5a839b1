"""Receiving what Weft exports: an OTLP collector, and a scraper."""

import concurrent.futures
import gzip
import http.server
import json
import ssl
import threading
import urllib.request
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

SIGNALS = {
    "/v1/traces": trace_service_pb2.ExportTraceServiceRequest,
    "/v1/metrics": metrics_service_pb2.ExportMetricsServiceRequest,
}


def tiny_model(folder, **changes):
    """A folder for --random-weights. Its tokens are bytes, and its context is too long for a test to fill."""
    config = dict.fromkeys(["hidden_size", "intermediate_size"], 32) | {
        "num_hidden_layers": 1,
        "eos_token_id": 0,
        **changes,
    }
    config |= {"model_type": "llama", "vocab_size": 256, "num_attention_heads": 2, "max_position_embeddings": 200_000}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plain(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


class Collector:
    """Keeps every export. With `tls`, an authority, a certificate and its key, it demands one of the sender too."""

    def __init__(self, protocol="http/protobuf", tls=None):
        self.exports, self.headers = {path: [] for path in SIGNALS}, []
        port = (self._serve_grpc if protocol == "grpc" else self._serve_http)(tls)
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{'https' if tls else 'http'}://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_METRIC_EXPORT_INTERVAL": "200",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def _keep(self, path, export, headers):
        self.headers.append(dict(headers))
        self.exports[path].append(export)

    def _serve_http(self, tls):
        keep = self._keep

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                keep(self.path, SIGNALS[self.path].FromString(body), self.headers)
                self.send_response_only(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls[0])
            context.load_cert_chain(*tls[1:])
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self, tls):
        def service(path, response):
            return SimpleNamespace(
                Export=lambda export, call: self._keep(path, export, call.invocation_metadata()) or response()
            )

        server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
        traces = service("/v1/traces", trace_service_pb2.ExportTraceServiceResponse)
        metrics = service("/v1/metrics", metrics_service_pb2.ExportMetricsServiceResponse)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
        if tls:
            authority, certificate, key = (path.read_bytes() for path in tls)
            port = server.add_secure_port(
                "127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
            )
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(None).wait()
        return port

    def spans(self, trace=None, name=None):
        """The spans so far, in the order in which they began."""
        spans = [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                began=span.start_time_unix_nano,
                ended=span.end_time_unix_nano,
                failed=span.status.code == span.status.STATUS_CODE_ERROR,
                attributes=plain(span.attributes),
                resource=plain(source.resource.attributes),
            )
            for export in self.exports["/v1/traces"]
            for source in export.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]
        wanted = (span for span in spans if trace in (None, span.trace) and name in (None, span.name))
        return sorted(wanted, key=lambda span: span.began)

    def metrics(self):
        """The latest export's metrics, by name."""
        sources = [source for export in self.exports["/v1/metrics"][-1:] for source in export.resource_metrics]
        return {one.name: one for source in sources for scope in source.scope_metrics for one in scope.metrics}


class Scrape:
    """What a role's --metrics-port says now."""

    def __init__(self, role):
        self.text = urllib.request.urlopen(role.addresses["Metrics"]).read().decode()
        self.families = list(text_string_to_metric_families(self.text))

    def samples(self, name):
        return [sample for family in self.families for sample in family.samples if sample.name == name]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def by(self, name, label):
        """The totals for each value of a label."""
        totals = {}
        for sample in self.samples(name):
            totals[sample.labels.get(label)] = totals.get(sample.labels.get(label), 0) + sample.value
        return totals
