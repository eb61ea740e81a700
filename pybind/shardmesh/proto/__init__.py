"""The protobuf messages of meshes and layouts, in `layout_pb2`."""
