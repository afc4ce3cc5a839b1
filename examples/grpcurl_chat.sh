#!/bin/sh
# Streams a chat reply with grpcurl, which learns the API by reflection.
exec grpcurl -plaintext -d '{
  "messages": [{"role": "user", "content": "What is the capital of France?"}],
  "sampling": {"temperature": 0},
  "ending": {"max_tokens": 40}
}' "${1:-127.0.0.1:50051}" weft.v1.Inference/GenerateStream
