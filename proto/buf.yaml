version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The service is `weft.v1.Inference`, and streamed and whole replies share their messages.
    - SERVICE_SUFFIX
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
