-- Read-only views for operators, a page at a time. They run as scripts to reach the right Cluster node.
local operations = {}

local function describe(key, waiting)
  local state = state_of(key)
  local row = {key = key, waiting = waiting, quotas = {}, limit = state.limit, hold_time = state.hold_time}
  row.holders = holders_of(state)
  if (state.paused or 0) > now then row.paused = state.paused < NEVER and state.paused - now or -1 end
  if state.open_until then row.open_for = max(0, state.open_until - now) end
  for id, counter in pairs(state.counters or {}) do
    if counter.ends > now then
      counter.id = id
      local meter = meter_of(counter)
      local quota = {used = meter.used(key, counter, counter), count = counter.count,
                     period = counter.period, burst = counter.burst}
      row.quotas[#row.quotas + 1] = quota
      if waiting > 0 then
        local first = entry_at('line:' .. key, 0)
        local cost = 1
        -- Those that wait are taken to cost what the oldest does.
        for _, claim in ipairs(first and lanes.get(first) and lanes.get(first).claims or {}) do
          for _, rule in ipairs(claim.key == key and claim.rules or {}) do
            if rule.id == id then cost = rule.cost end
          end
        end
        quota.drain = meter.room_at(key, counter, counter, waiting * cost, 0) - now
      end
    end
  end
  if waiting > 0 then
    local _, in_line = entry_at('line:' .. key, 0)
    local _, booked = entry_at('booked:' .. key, 0)
    local oldest = min(in_line or NEVER, booked or NEVER)
    row.oldest = oldest < NEVER and waited_since(oldest) or nil
  end
  return row
end

function operations.blocked_keys()
  local page, rows = redis_call('HSCAN', prefix .. 'counts', request.cursor, 'COUNT', 1000), {}
  for index = 1, #page[2], 2 do
    rows[#rows + 1] = {page[2][index], tonumber(page[2][index + 1])}
  end
  return {cursor = tostring(page[1]), rows = rows}
end

function operations.active_keys()
  local start = prefix .. 'state:'
  local pattern = string.gsub(start, '[%*%?%[%]\\]', '\\%0') .. '*'
  local page, rows = redis_call('SCAN', request.cursor, 'MATCH', pattern, 'COUNT', 1000), {}
  for index, name in ipairs(page[2]) do rows[index] = string.sub(name, #start + 1) end
  return {cursor = tostring(page[1]), rows = rows}
end

function operations.describe()
  local rows = {}
  for _, key in ipairs(request.keys) do
    local waiting = tonumber(redis_call('HGET', prefix .. 'counts', key) or 0)
    if request.idle_too or waiting > 0 or next(state_of(key)) then rows[#rows + 1] = describe(key, waiting) end
  end
  return {rows = rows}
end

function operations.waiters()
  local page, rows = redis_call('HSCAN', waiters.key, request.cursor, 'COUNT', 200), {}
  for index = 1, #page[2], 2 do
    local waiter = waiters.read(page[2][index], page[2][index + 1])
    local key = key_waited_on(waiter)
    -- A message that no dispatcher has confirmed is under no key, but only the store has it.
    if (key or waiter.message) and (not request.keys or request.keys[key or '']) then
      rows[#rows + 1] = {waiter.ticket, waiter.id}
    end
  end
  return {cursor = tostring(page[1]), rows = rows}
end

function operations.totals()
  local _, due = entry_at('due', 0)
  return {
    actors = redis_call('HGETALL', prefix .. 'actors'),
    open_circuits = redis_call('ZCOUNT', prefix .. 'open', now, '+inf'),
    next_timer = due and due - now,
  }
end

return encode(operations[request.operation]())
