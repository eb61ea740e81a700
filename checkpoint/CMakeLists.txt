shardmesh_add_folders(dcp hub load save state)
