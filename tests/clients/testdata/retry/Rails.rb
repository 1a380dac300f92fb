
$stdout.flush.sync = true

while $stdin.gets
  begin
    ApplicationRecord.with_slot("acme") do
      ApplicationRecord.connection.execute("INSERT INTO visits DEFAULT VALUES")
      puts "holding"
      $stdin.gets
    end
    puts "stored"
  rescue ActiveRecord::ActiveRecordError => error
    puts "failed: #{error.message.tr("\n", " ")}"
  ensure
    ApplicationRecord.connection_pool.release_connection # As Rails does after each request.
  end
end
