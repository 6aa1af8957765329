-- Writes something for the connection to wait on (see failover.py). A replica that has this write has all earlier
-- ones too, including the broker's.
local request = require('request')

redis.call('SET', request.prefix .. 'last-write', request.now, 'PX', request.lease)
return request.answer({})
