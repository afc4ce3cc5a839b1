"""Streams a chat reply over gRPC: pip install grpcio grpcio-tools"""

import sys
from pathlib import Path

import grpc

# This compiles the API's files on the fly. An application would generate its stubs with protoc.
sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
messages, services = grpc.protos_and_services("weft/v1/inference.proto")

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
client = services.InferenceStub(grpc.insecure_channel(address))

request = messages.GenerateRequest(
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    sampling={"temperature": 0},
    ending={"max_tokens": 40},
)
for piece in client.GenerateStream(request):
    print(piece.choices[0].text, end="", flush=True)
print()
