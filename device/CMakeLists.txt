shardmesh_add_folders(exec tensor)
