shardmesh_add_folders(catalogue data net)
