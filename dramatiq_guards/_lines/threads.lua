-- The claim on a queue's worker threads. It always has room, since only a free thread takes a waiter. Its line is
-- where tenants take turns when threads are what is short.
local now = require('request').now

local function nothing() end

return {ready_at = function() return now end, spacing = function() return 0 end, take = nothing, undo = nothing}
